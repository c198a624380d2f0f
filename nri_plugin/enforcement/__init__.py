"""Makes the host say what the books say."""
