"""What the server and the engine both know about images: their files, and the tokens that they take. No torch."""
