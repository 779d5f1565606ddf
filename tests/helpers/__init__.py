"""Models, flows and measurements that the tests share."""
