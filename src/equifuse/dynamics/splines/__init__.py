"""Smooth functions of one number as splines: fitting them, and looking them up inside an equation."""
