"""What operators see: metrics, the event history and the log."""
