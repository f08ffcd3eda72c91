find_package(prometheus-cpp CONFIG REQUIRED)

glm_library(metrics SOURCES metrics.cc DEPS glm_base PRIVATE_DEPS prometheus-cpp::core)
