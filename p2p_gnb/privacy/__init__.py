"""The guards on the totals. The site's gate applies them, so no analysis has to."""
