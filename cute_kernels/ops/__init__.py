"""Torch launchers, one file an operator: check the arguments, pick a kernel, launch it.

Kernels are imported where they are launched, so that importing the library does not import the DSL.
"""
