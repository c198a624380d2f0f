"""Setting a node up: `facts` reads it, `checks` judge it, and `steps` act on it."""
