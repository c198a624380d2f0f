from nri_plugin.cli.drawing.cpumap import cpu_map

__all__ = ["cpu_map"]
