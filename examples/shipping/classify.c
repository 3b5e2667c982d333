/* Run an image classifier that has become a library, with neither Python nor torch.
 *
 *   python -m torch_backend library classifier.restride lib --name classifier
 *   cc examples/shipping/classify.c -Ilib -Llib -lclassifier -Wl,-rpath,lib -o classify
 *   ./classify lib/classifier.weights 224 224 < pixels
 *
 * Standard input holds any number of images, each 3 x height x width floats. It prints each one's likeliest class.
 */
#include <stdio.h>
#include <stdlib.h>

#include "classifier.h"

static int report(void) {
  fprintf(stderr, "%s\n", classifier_error());
  return 1;
}

static int64_t likeliest(const float* scores, int64_t count) {
  int64_t best = 0;
  for (int64_t n = 1; n < count; n++)
    if (scores[n] > scores[best]) best = n;
  return best;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s WEIGHTS HEIGHT WIDTH < PIXELS\n", argv[0]);
    return 2;
  }
  classifier_model* model;
  if (classifier_load(argv[1], 0, &model)) return report();

  int64_t shape[] = {1, 3, atoi(argv[2]), atoi(argv[3])};
  const size_t bytes = 3 * shape[2] * shape[3] * sizeof(float);
  DLTensor image = {.data = malloc(bytes), .device = {kDLCPU, 0}, .ndim = 4, .dtype = {kDLFloat, 32, 1}, .shape = shape};

  while (image.data && fread(image.data, bytes, 1, stdin) == 1) {
    DLManagedTensorVersioned* scores;
    if (classifier_run(model, &image, 1, &scores, 1)) return report();
    printf("%lld\n", (long long)likeliest(scores->dl_tensor.data, scores->dl_tensor.shape[1]));
    scores->deleter(scores);
  }

  free(image.data);
  classifier_free(model);
  return 0;
}
