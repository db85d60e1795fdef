"""What a connector for any engine needs. It imports no engine, and is not public interface."""
