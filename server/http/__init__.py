"""The ASGI app: routes, middleware, and a request from its body to its last byte."""
