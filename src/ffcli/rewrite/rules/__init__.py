"""The built-in rules, a file per group."""
