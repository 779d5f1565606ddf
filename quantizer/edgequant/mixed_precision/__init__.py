"""The search for the fastest formats that satisfy the constraints."""
