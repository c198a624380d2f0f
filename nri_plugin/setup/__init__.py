"""Setting a node up. `discovery` reads it into `facts`, which `checks` judge and `steps` act on."""
