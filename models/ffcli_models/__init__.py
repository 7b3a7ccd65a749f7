"""The built-in architectures, each a `Config` and a `build` function on the public builder."""
