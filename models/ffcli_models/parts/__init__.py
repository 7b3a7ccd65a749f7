"""The layers and configuration keys that several built-ins share."""
