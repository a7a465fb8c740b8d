"""The same app as several replicas on Ray Serve. Only `deploy` and `router` import Ray.

client -> Serve's proxy -> front (reads the body) -> router (picks a replica) -> replica (the app)
"""
