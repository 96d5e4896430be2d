"""Inputs, reference, accuracy rule and timer: one copy for the tuner, the benchmark and the tests."""
