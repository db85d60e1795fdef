"""What a connector for any engine needs."""
