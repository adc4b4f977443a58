"""What a run leaves on disk: its result folder, and the site's lasting state."""
