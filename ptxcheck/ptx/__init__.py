"""PTX text → statements with resolved operands."""
