"""Rows, file formats, images, collators and the embedded sets."""
