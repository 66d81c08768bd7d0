"""The ops and kernels that users call directly or define themselves, each beside its plans.

The compiler needs none of them, though a rule may give one.
"""
