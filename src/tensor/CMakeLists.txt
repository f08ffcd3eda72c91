glm_library(tensor SOURCES convert.cc DEPS glm_base)
