"""Hooks into other libraries' attention functions, and readers of their arguments, for the switch and for `trace`."""
