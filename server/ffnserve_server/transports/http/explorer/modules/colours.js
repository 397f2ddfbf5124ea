// The colour scale. It is linear over the usual values, and outliers go on from there to near black, logarithmically.
// So one huge value neither flattens the rest nor hides among them.
import { element, short } from "./dom.js";

const ZERO = [240, 240, 240];
const NEGATIVE = { full: [33, 102, 172], darkest: [4, 14, 60] };
const POSITIVE = { full: [214, 84, 36], darkest: [56, 0, 6] };
// For normally distributed values, this many medians are about four standard deviations.
const MEDIANS_TO_FULL_COLOUR = 6;
// Below this brightness, out of 255, white text is easier to read than black.
const DARK_BRIGHTNESS = 110;

// `limit` is the size that takes the full colour, and `largest` is the size of the most extreme value.
export function scaleOf(rows) {
  const sizes = Float64Array.from(rows.flat(), Math.abs).filter((size) => size > 0).sort();
  if (!sizes.length) return { limit: 0, largest: 0 };
  const largest = sizes.at(-1);
  const median = sizes[(sizes.length - 1) >> 1];
  const usual = MEDIANS_TO_FULL_COLOUR * median;
  // A value that is only just past the usual ones is no outlier, and must not be drawn as one.
  return { limit: largest > 2 * usual ? usual : largest, largest };
}

const blend = (from, to, share) => from.map((start, channel) => Math.round(start + share * (to[channel] - start)));

// It gives [red, green, blue].
export function colourOf(value, { limit, largest }) {
  if (value === 0) return ZERO;
  const { full, darkest } = value < 0 ? NEGATIVE : POSITIVE;
  const size = Math.abs(value);
  if (size <= limit) return blend(ZERO, full, size / limit);
  return blend(full, darkest, Math.log(size / limit) / Math.log(largest / limit));
}

export const isDark = ([red, green, blue]) => 0.3 * red + 0.59 * green + 0.11 * blue < DARK_BRIGHTNESS;

export function legend(scale) {
  const { limit, largest } = scale;
  if (!largest) return element("div", { className: "legend" }, "Every value is zero.");
  const bar = element("i");
  bar.style.background = `linear-gradient(90deg, rgb(${NEGATIVE.full}), rgb(${ZERO}), rgb(${POSITIVE.full}))`;
  const beyond = largest > limit ? [element("span", {}, `darker up to ±${short(largest)}`)] : [];
  return element("div", { className: "legend" }, short(-limit), bar, short(limit), ...beyond);
}
