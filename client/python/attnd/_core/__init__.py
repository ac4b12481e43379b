"""What the public modules do, whether their executor is a server or an engine in this process."""
