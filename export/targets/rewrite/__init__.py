"""Rewrites from one TinyLM to another that computes the same, in a form that another runtime has.

`forms` says which folds each runtime needs. They are in `layers` and `stream`, and `compare` checks the result.
"""
