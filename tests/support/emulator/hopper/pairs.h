#pragma once

template <class Element>
u32 add_pairs(u32 a, u32 b) {
  const Pack<Element, 2> left = {a}, right = {b};
  return round_pair<Element>(left[0] + right[0], left[1] + right[1]);
}

template <class Element>
u32 multiply_pairs(u32 a, u32 b) {
  const Pack<Element, 2> left = {a}, right = {b};
  return round_pair<Element>(left[0] * right[0], left[1] * right[1]);
}
