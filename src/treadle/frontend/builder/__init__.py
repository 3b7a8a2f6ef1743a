"""What the importers share: building a graph whose sizes are folded where they are known, and checked elsewhere."""
