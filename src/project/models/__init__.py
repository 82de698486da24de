"""Backbones, their profiles, vision features, and the objects that users load."""
