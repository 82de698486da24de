"""Contrastive training of an embedder."""
