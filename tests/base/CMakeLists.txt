glm_test(base SOURCES base_test.cc DEPS glm_base)
