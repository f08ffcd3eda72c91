glm_test(client SOURCES client_test.cc replica_watch_test.cc DEPS glm_replica_fixture)
