"""The one way to change the books, and the one way to look at them."""
