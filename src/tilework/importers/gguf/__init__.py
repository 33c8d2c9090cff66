"""GGUF, the format of llama.cpp. A file holds no graph, only the name of an architecture."""

from tilework.importers.gguf.architectures import Transformer
from tilework.importers.gguf.reader import GGUFFile

__all__ = ["GGUFFile", "Transformer"]
