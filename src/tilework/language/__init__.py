"""Language models: tokenizing, chat templates and the loop that generates text."""

from tilework.language.model import LanguageModel

__all__ = ["LanguageModel"]
