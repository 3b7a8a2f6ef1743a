"""From blocks to flat loops that any back end can print, and from a graph to its host function."""
