"""What the Helm chart's pods run, in place of systemd, `install` and `uninstall`."""
