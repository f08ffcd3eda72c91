glm_test(model SOURCES model_test.cc DEPS glm_backend_fixture)
