"""The built-in architectures. Each module here is one, under the module's name; what they share is in `parts`.

A module has a one-line docstring, a `Config` and a function `build(config)`, and uses only ffcli's public API. If it
also has a list `FAMILIES`, it builds those families' `config.json` files. `mixtral.py` is a short example of all four.
"""
