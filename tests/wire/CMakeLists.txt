glm_test(wire SOURCES codec_test.cc DEPS glm_codec)
