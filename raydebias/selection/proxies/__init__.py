"""Each kind of proxy is one subclass of base.Proxy, and one line in registry.py."""
