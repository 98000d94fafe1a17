"""Codecs, the exact average and the outer step. Tensors in, tensors out."""

__all__: list[str] = []  # private
