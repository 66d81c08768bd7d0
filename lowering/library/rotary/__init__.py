"""RoPE as serving engines call it: into a paged cache, and with YaRN."""
