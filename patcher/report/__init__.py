"""What a run has to say: findings and the summary of a conversion."""
