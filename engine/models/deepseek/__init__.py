"""The native DeepSeek-V3 (also R1 and Kimi K2), V3.2 and V4, whose heads share one latent in the paged cache."""
