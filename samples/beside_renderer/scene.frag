#version 450
// Shiny balls that circle above a chequered floor.
layout(push_constant) uniform Frame { vec2 size; float seconds; };
layout(location = 0) out vec4 pixel;

const int kBalls = 6;
const int kFloor = kBalls;
const float kRadius = 0.6;
const vec3 kSun = normalize(vec3(0.6, 0.8, -0.4));
vec3 centres[kBalls];

// Gives what the ray meets first, or -1.
int trace(vec3 from, vec3 along, out float reach) {
  int nearest = along.y < 0.0 ? kFloor : -1;
  reach = along.y < 0.0 ? -from.y / along.y : 1e9;
  for (int ball = 0; ball < kBalls; ++ball) {
    vec3 to_centre = centres[ball] - from;
    float middle = dot(to_centre, along);
    float half_squared = kRadius * kRadius + middle * middle - dot(to_centre, to_centre);
    float entry = middle - sqrt(max(half_squared, 0.0));
    if (half_squared > 0.0 && entry > 0.0 && entry < reach) {
      reach = entry;
      nearest = ball;
    }
  }
  return nearest;
}

void main() {
  for (int ball = 0; ball < kBalls; ++ball) {
    float angle = seconds + 6.2832 * ball / kBalls;
    centres[ball] = vec3(2.2 * cos(angle), kRadius + 0.8 * abs(sin(2.0 * seconds + ball)), 2.2 * sin(angle));
  }
  vec2 spot = (gl_FragCoord.xy - 0.5 * size) / size.y;
  vec3 from = vec3(0.0, 2.2, -6.0);
  vec3 along = normalize(vec3(spot.x, -spot.y - 0.25, 1.0));
  vec3 colour = vec3(0.0);
  float share = 1.0;
  for (int bounce = 0; bounce < 2; ++bounce) {
    float reach, unused;
    int met = trace(from, along, reach);
    vec3 sky = mix(vec3(0.85, 0.88, 0.92), vec3(0.3, 0.5, 0.9), clamp(3.0 * along.y, 0.0, 1.0));
    if (met < 0) {
      colour += share * sky;
      break;
    }
    from += reach * along;
    vec3 normal = met == kFloor ? vec3(0.0, 1.0, 0.0) : (from - centres[met]) / kRadius;
    vec3 paint = met == kFloor ? vec3(0.45 + 0.4 * mod(floor(from.x) + floor(from.z), 2.0))
                               : 0.55 + 0.45 * cos(met + vec3(0.0, 2.1, 4.2));
    from += 0.002 * normal;
    float light = 0.3 + (trace(from, kSun, unused) < 0 ? 0.7 * max(dot(normal, kSun), 0.0) : 0.0);
    colour += 0.8 * share * mix(sky, paint * light, exp(-0.002 * reach * reach));
    along = reflect(along, normal);
    share *= 0.2;
  }
  pixel = vec4(sqrt(colour), 1.0);
}
