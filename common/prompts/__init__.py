"""Templates and users' files, turned into checked, tokenised prompts."""
