"""What cards are present, and what is known of cards that are not."""
