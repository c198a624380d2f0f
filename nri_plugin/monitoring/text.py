from nri_plugin.wording import counted, printable

__all__ = ["counted", "printable"]
