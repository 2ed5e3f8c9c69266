"""One file for llama.cpp and what is built on it, and a Modelfile for Ollama."""

from .target import Gguf

__all__ = ["Gguf"]
