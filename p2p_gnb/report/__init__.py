"""Drawing results' sections: as `report.html`, and as text for the terminal."""
