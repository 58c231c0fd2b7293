"""Shows stored records in the terminal and as an HTML page."""
