"""The two libraries that compute masks, each behind the `Matcher` protocol."""
